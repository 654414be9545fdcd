apiVersion: v2
name: slipway
description: One control plane for training jobs, image builds and Ray services
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"

# Runs in a build pod, once the builder has sent /work/in. It needs no registry of Slipway's:
# the base image and the cached steps arrive as directories, and the builder fetches the result.
set -eu
cd /work/in
mkdir -p ../report/steps ../tmp layout/blobs/sha256

# The request's variables, if the pod's spec may not hold them. The dot keeps final newlines.
for file in variables/*; do
  [ -f "$file" ] || continue
  slipway_value=$(cat "$file" && echo .)
  export "${file#*/}=${slipway_value%.}"
done
for file in environment/*; do
  [ ! -f "$file" ] || printenv "${file#*/}" >/dev/null || export "${file#*/}=$(cat "$file")"
done
# buildah could read a variable itself, but by way of /dev/shm, which it may not remount in a pod.
for file in secrets/*; do
  [ ! -f "$file" ] || printenv "${file#*/}" | head -c -1 >"$file"
done
if [ -d trust ]; then
  cat /etc/ssl/certs/ca-certificates.crt /etc/pki/tls/certs/ca-bundle.crt >>trust/ca.pem 2>/dev/null || true
  export SSL_CERT_FILE=/work/in/trust/ca.pem
fi
export TMPDIR=/work/tmp BUILDAH_ISOLATION=chroot REGISTRY_AUTH_FILE=/work/in/auth.json
export CONTAINERS_STORAGE_CONF=/work/in/storage.conf CONTAINERS_REGISTRIES_CONF=/work/in/registries.conf

store_with() {
  printf '[storage]\ndriver = "%s"\ngraphroot = "/work/%s"\nrunroot = "/work/%s-run"\n' "$1" "$1" "$1" >storage.conf
}
store_with overlay
if ! buildah images >../tmp/trial 2>&1; then
  echo "Using the slower vfs storage, since overlay is refused: $(cat ../tmp/trial)"
  store_with vfs
fi

# Whether the node is at fault. Where buildah can work, this trial fails only on the missing program.
is_node_unsupported() {
  {
    buildah --log-level=error from --name=trial scratch >/dev/null &&
      buildah --log-level=error run trial /no-program
  } >../tmp/trial 2>&1 || true
  case $(cat ../tmp/trial) in
    *no-program*) return 1 ;;
    *unshare* | *amespace* | *id_map* | *"not permitted"* | *"ermission denied"*) ;;
    *) return 1 ;;
  esac
}
# Maps a failure to the exit code that the builder expects: 137 for memory, 78 for the node.
explain() {
  [ "$1" != 0 ] || return 0
  # Under cgroup v1 the kernel kills one process, and Kubernetes does not always notice.
  for file in /sys/fs/cgroup/memory.events /sys/fs/cgroup/memory/memory.oom_control; do
    case $(cat $file 2>/dev/null) in *"oom_kill "[1-9]*) exit 137 ;; esac
  done
  if is_node_unsupported; then
    head -n 2 ../tmp/trial | head -c 500 | tr '\n' ' ' >/dev/termination-log || true
    exit 78
  fi
  # buildah may end with a step's own code.
  [ "$1" != 78 ] || exit 1
}
trap 'explain $?' EXIT

for file in flags/*; do
  [ ! -f "$file" ] || set -- "$@" "$(cat "$file")"
done
base=
if [ -d base ]; then
  base=$(buildah pull --quiet dir:base)
  set -- "$@" "--from=$base"
fi
for step in steps/*; do
  [ ! -d "$step" ] || buildah pull --quiet "dir:$step" >/dev/null || break
done
rm -rf blobs

# In the OCI format, SHELL and HEALTHCHECK would be dropped.
set -- build --layers --format=docker --identity-label=false --iidfile=../tmp/id "$@" /work/in/context
if [ -s hide.sed ]; then
  for tool in sed grep gzip; do "$tool" --version >/dev/null; done
  { buildah "$@" 2>&1 || echo $? >../tmp/failed; } | LC_ALL=C sed -u -f hide.sed
  [ ! -f ../tmp/failed ] || exit "$(cat ../tmp/failed)"
else
  buildah "$@"
fi
image=$(cat ../tmp/id)

if [ -f survey ]; then
  container=$(buildah from --pull-never "$image")
  # Into a file, since buildah may exit before it has relayed a command's last output.
  : >../tmp/survey
  buildah run --user=0 --volume=/work/tmp/survey:/.slipway-survey "$container" sh -c '
    exec >/.slipway-survey
    stat -c "%F %a %u %g" /home /home/bentoml /home/bentoml/bento
    while IFS=: read -r name _ id _; do [ "$name" != bentoml ] || user=$id; done </etc/passwd
    while IFS=: read -r name _ id _; do [ "$name" != bentoml ] || group=$id; done </etc/group
    echo "user $user $group"
    links() {
      for path in "$1"/* "$1"/.[!.]* "$1"/..?*; do
        if [ -L "$path" ]; then echo "link $path"; elif [ -d "$path" ]; then links "$path"; fi
      done
    }
    cd /home/bentoml/bento && links . && echo end' || true
  head -c 65536 ../tmp/survey >../report/survey
fi

# The layout starts with an empty file for each layer that the registry has, so those are skipped.
buildah push --quiet --digestfile=../tmp/digest "$image" oci:/work/in/layout
for file in secret-lines/*; do
  # The blobs that are not compressed are no new layers.
  if [ -f "$file" ] && for blob in layout/blobs/sha256/*; do gzip -dc <"$blob" 2>/dev/null || true; done |
    tr '\0' '\n' | LC_ALL=C grep -aqFf "$file"; then
    echo "A step wrote ${file#*/name-} of the Secret yatai-image-builder-build-args into a file of the image." \
      "Remove that file in the same step. If the value is no secret, the operator can move it to build_args." |
      tee /dev/termination-log
    exit 1
  fi
done
cp "layout/blobs/sha256/$(cut -d: -f2 ../tmp/digest)" ../report/manifest
buildah inspect --type=image --format='{{.Config}}' "$image" >../report/config
if [ -d base ]; then
  for step in $(buildah images --all --quiet --no-trunc); do
    [ "${step#*:}" = "$base" ] ||
      buildah inspect --type=image --format='{{.Config}}' "$step" >"../report/steps/${step#*:}"
  done
fi

touch ../built
until [ -e ../collected ]; do sleep 0.1; done

# Runs once, as the first process in a sandbox's new namespaces, with $node_ip set.

# The kubelet and containerd have fixed paths under these.
for path in /run /var/lib /var/log; do
  mount -t tmpfs -o mode=755 tmpfs $path
done

# The kubelet insists on writing machine-wide settings such as kernel.panic_on_oops.
# It gets copies of those to write to, and the rest read-only.
for path in /proc/sys/kernel /proc/sys/vm; do
  mount -o bind $path $path
  mount -o remount,bind,ro $path
done
for setting in kernel/panic kernel/panic_on_oops kernel/keys/root_maxkeys \
    kernel/keys/root_maxbytes vm/overcommit_memory vm/panic_on_oom; do
  [ -e /proc/sys/$setting ] || continue
  cat /proc/sys/$setting >/run/${setting##*/}
  mount -o bind /run/${setting##*/} /proc/sys/$setting
done

# Volumes must propagate to containers. The link with the host's mounts is already cut.
mount --make-rshared /

# Service addresses need a default route. This one ends on a bridge with no ports.
ip link set lo up
ip link add node0 type bridge
ip address add "$node_ip/24" dev node0
ip link set node0 up
ip route add default dev node0
echo 1 >/proc/sys/net/ipv4/ip_forward
if [ -d /proc/sys/net/bridge ]; then
  echo 1 >/proc/sys/net/bridge/bridge-nf-call-iptables
fi

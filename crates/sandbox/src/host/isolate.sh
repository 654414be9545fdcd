# Runs as the first process in new namespaces: the sandbox's own, and each node's.

# The kubelet, containerd and iptables have fixed paths under these.
for path in /run /var/lib /var/log; do
  mount -t tmpfs -o mode=755 tmpfs $path
done

# The kubelet insists on writing machine-wide settings such as kernel.panic_on_oops.
# It gets copies of those to write to, and the rest read-only.
for path in /proc/sys/kernel /proc/sys/vm; do
  mount -o bind $path $path
  mount -o remount,bind,ro $path
done
# It only reads the last two, in which a node differs from the host.
for setting in kernel/panic kernel/panic_on_oops kernel/keys/root_maxkeys \
    kernel/keys/root_maxbytes vm/overcommit_memory vm/panic_on_oom \
    kernel/random/boot_id kernel/threads-max; do
  [ -e /proc/sys/$setting ] || continue
  cat /proc/sys/$setting >/run/${setting##*/}
  mount -o bind /run/${setting##*/} /proc/sys/$setting
done

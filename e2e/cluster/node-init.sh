#!/bin/sh
# Process 1 of a node, in fresh namespaces: builds the node's root and runs its daemons.
# Usage: node-init.sh NAME DIRECTORY DEBIAN_ROOT KUBERNETES_BIN ADDRESS LABELS [CGROUP_V1_CONTROLLERS...]
set -eu
name=$1 directory=$2 debian=$3 kubernetes=$4 address=$5 labels=$6
shift 6

cd "$directory"
mkdir -p lower work root
mount --bind "$debian" lower
mount -t overlay overlay -o lowerdir=lower,upperdir=upper,workdir=work root
mkdir -p root/proc root/sys root/dev root/run root/tmp root/var/lib root/var/log root/opt/kubernetes root/old
# containerd's overlays cannot lie on another overlay.
mount --bind var-lib root/var/lib
mount --bind log root/var/log
mount --bind -o ro "$kubernetes" root/opt/kubernetes
cd root

mount -t proc proc proc
mount -t sysfs -o ro sysfs sys
mount -t tmpfs tmpfs run
mount -t tmpfs -o mode=755 tmpfs dev
for device in null zero full random urandom tty kmsg; do cp -a "/dev/$device" dev/; done
mkdir dev/pts dev/shm
mount -t devpts -o newinstance,ptmxmode=0666 devpts dev/pts
ln -s pts/ptmx dev/ptmx
ln -s /proc/self/fd dev/fd

if [ $# = 0 ]; then
    mount -t cgroup2 cgroup2 sys/fs/cgroup
    sed 's/[^ ][^ ]*/+&/g' sys/fs/cgroup/cgroup.controllers >sys/fs/cgroup/cgroup.subtree_control
else
    mount -t tmpfs tmpfs sys/fs/cgroup
fi
for controllers in "$@"; do
    hierarchy=sys/fs/cgroup/${controllers#name=}
    case $controllers in name=*) controllers=none,$controllers ;; esac
    mkdir "$hierarchy"
    mount -t cgroup -o "$controllers" cgroup "$hierarchy"
done

# The kubelet insists on these machine-wide settings. It gets private files that say so instead.
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    file=$(mktemp -p run)
    echo "${setting#*=}" >"$file"
    mount --bind "$file" "proc/sys/${setting%=*}"
done

# These belong to the node's own namespaces.
echo "$name" >proc/sys/kernel/hostname
echo 1 >proc/sys/net/ipv4/ip_forward
echo 1 >proc/sys/net/bridge/bridge-nf-call-iptables

pivot_root . old
cd /
export PATH=/opt/kubernetes:/usr/sbin:/usr/bin:/sbin:/bin
hash -r
umount --lazy /old
mount --make-rshared /

until ip route | grep -q '^10\.96\.'; do sleep 0.05; done

supervise() {
    while :; do
        env -i PATH="$PATH" "$@" >>"/var/log/$1.log" 2>&1 || true
        sleep 1
    done &
}
supervise containerd
until [ -S /run/containerd/containerd.sock ]; do sleep 0.05; done
supervise kubelet --config=/etc/kubernetes/kubelet.json --kubeconfig=/etc/kubernetes/kubelet.conf \
    --node-ip="$address" --node-labels="$labels"
supervise kube-proxy --config=/etc/kubernetes/kube-proxy.json
wait

#!/bin/sh
# Unpacks an archive into a containerd state directory, and drops outdated images. Runs in fresh namespaces.
# Usage: seed-images.sh DEBIAN_ROOT STATE ARCHIVE OUTDATED_IMAGE...
set -eu
root=$1 state=$2 archive=$3
shift 3

mount --bind "$state" "$root/var/lib/containerd"
mount --rbind /dev "$root/dev"
mount -t proc proc "$root/proc"
mount -t tmpfs tmpfs "$root/run"
mount -t tmpfs tmpfs "$root/tmp"
printf 'version = 2\ndisabled_plugins = ["io.containerd.grpc.v1.cri"]\n' >"$root/run/config.toml"

images() { chroot "$root" /usr/bin/ctr --namespace=k8s.io images "$@"; }

chroot "$root" /usr/bin/containerd --config /run/config.toml --log-level error &
until [ -S "$root/run/containerd/containerd.sock" ]; do
    kill -0 $!
    sleep 0.05
done
images import - <"$archive"
[ $# -eq 0 ] || images remove --sync "$@"
kill $!
wait

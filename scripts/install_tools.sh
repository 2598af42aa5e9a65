#!/usr/bin/env bash
# Puts the programs that the tests need into .tools/bin. Debian's packages are unpacked there rather than
# installed, so that this starts no system service. With the argument `etcd`, it stops after that one.
set -euo pipefail

KUBERNETES_VERSION=1.34.3
TOOLS="$(cd "$(dirname "$0")/.." && pwd)/.tools"
export PATH="$TOOLS/bin:$PATH" MAMBA_ROOT_PREFIX="$TOOLS/mamba"
mkdir -p "$TOOLS/bin"

have() { command -v "$1" >/dev/null; }
is_root() { [ "$(id -u)" = 0 ]; }

apt_get() {
  # A fresh machine has no package lists yet.
  apt-get -qq "$@" 2>/dev/null || { is_root && apt-get -qq update && apt-get -qq "$@"; }
}

unpack() (
  have apt-get || exit
  downloads=$(mktemp -d)
  trap 'rm -rf "$downloads"' EXIT
  cd "$downloads" && apt_get -o APT::Sandbox::User="$(id -un)" download "$@" || exit
  for package in *.deb; do dpkg-deb --extract "$package" "$TOOLS/debian" || exit; done
)

link() { # NAME...
  for name; do
    ln -sf "$(find "$TOOLS"/debian/{,usr/}{bin,sbin} -name "$name" 2>/dev/null | head -n 1)" "$TOOLS/bin/$name" || return
  done
}

conda_forge() { # FOLDER ARGUMENT...
  have micromamba && micromamba create --yes --quiet --prefix "$TOOLS/$1" --override-channels -c conda-forge "${@:2}"
}

install_etcd() {
  { unpack etcd-server && link etcd; } || { conda_forge etcd etcd && ln -sf "$TOOLS/etcd/bin/etcd" "$TOOLS/bin/"; }
}

install_kubernetes() {
  local packages=("kubernetes-server=$KUBERNETES_VERSION" "kubernetes-client=$KUBERNETES_VERSION") emulator=
  [ "$(uname -s)" = Linux ] && have micromamba || return
  if ! conda_forge kubernetes "${packages[@]}" >/dev/null 2>&1; then
    conda_forge kubernetes --platform linux-64 "${packages[@]}" || return
    if [ "$(uname -m)" != x86_64 ]; then
      echo "Found no Kubernetes build for $(uname -m); the x86-64 one will run under qemu."
      unpack qemu-user-static libc6-amd64-cross || return
      local lib="$TOOLS/debian/usr/x86_64-linux-gnu/lib"
      emulator="'$TOOLS/debian/usr/bin/qemu-x86_64-static' '$lib/ld-linux-x86-64.so.2' --library-path '$lib'"
    fi
  fi
  for name in kubectl kubelet kube-scheduler kube-controller-manager kube-apiserver; do
    printf '#!/bin/sh\nexec %s "$@"\n' "$emulator '$TOOLS/kubernetes/bin/$name'" >"$TOOLS/bin/$name"
    chmod +x "$TOOLS/bin/$name"
  done
}

install_container_runtime() {
  { have ip || apt_get install --yes --no-install-recommends iproute2; } &&
    unpack containerd runc containernetworking-plugins busybox-static &&
    ln -sfn "$TOOLS/debian/usr/lib/cni" "$TOOLS/bin/cni" &&
    link runc ctr containerd-shim-runc-v2 busybox containerd
}

have etcd || install_etcd || {
  echo "The tests need etcd. Put it on PATH (https://etcd.io/docs/latest/install/), or install micromamba." >&2
  exit 1
}

if [ "${1:-}" = etcd ] || { have kind && have kubectl && docker info >/dev/null 2>&1; }; then
  exit
fi
# Without these the end-to-end tests are skipped, or in CI fail, and say so themselves.
have kube-apiserver || install_kubernetes ||
  echo "For the end-to-end tests, install kind, kubectl and Docker, or on Linux micromamba." >&2
if is_root && have kubelet && [ ! -e "$TOOLS/bin/containerd" ]; then
  install_container_runtime || echo "Could not get containerd, so the test cluster will run no pods." >&2
fi

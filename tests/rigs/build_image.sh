#!/bin/bash
# Builds a small Debian image for the container tests, once, and prints its path. `root` beside it is the
# same, unpacked, for users who cannot mount one. Needs root, debootstrap and apptainer.
# Like containers/rlvr.def it looks for Python in /opt/venv, where the tests bind theirs.
set -euo pipefail
OUT=${XDG_CACHE_HOME:-$HOME/.cache}/rlvr-test-image
if [ ! -e "$OUT/image.sif" ] || [ ! -e "$OUT/root/usr/bin/bwrap" ]; then
  rm -rf "$OUT"; mkdir -p "$OUT"
  (. /etc/os-release; debootstrap --variant=minbase --include=python3,libgomp1,bubblewrap "$VERSION_CODENAME" "$OUT/root") >"$OUT/log"
  rm -rf "$OUT"/root/var/cache/apt/archives/*.deb
  mkdir -p "$OUT/root/.singularity.d/env" "$OUT/root/opt/venv"
  chmod 755 "$OUT/root/root" # Python may be bound below it.
  echo 'export PATH=/opt/venv/bin:$PATH' >"$OUT/root/.singularity.d/env/90-environment.sh"
  apptainer build --mksquashfs-args='-comp lz4' "$OUT/partial.sif" "$OUT/root" >>"$OUT/log" 2>&1
  mv "$OUT/partial.sif" "$OUT/image.sif"
fi
echo "$OUT/image.sif"

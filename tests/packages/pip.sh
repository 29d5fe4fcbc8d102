#!/bin/sh
# Installs the last commit of a checkout by its URL, as a user of pip would, and runs the README's command for PyTorch.
# It writes to the current folder.
set -eu
python3 -m venv venv
export PATH="$PWD/venv/bin:$PATH"
# Older releases of pip refuse a URL that has no host.
pip install --quiet "outboard[torch] @ git+file://localhost$1"
readme=$(grep -o -m 1 '^outboard run -- torchrun [^#]*' "$1/README.md")
sh -c "$readme" | tee printed
grep -q 'outboard used offload progress' printed
grep -q '^outboard is .* times as fast' printed

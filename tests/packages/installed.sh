#!/bin/sh
# Uses the installation under a prefix as a C programmer would. It writes to the current folder.
set -eu
prefix=$1
examples=$prefix/share/doc/outboard/examples
libdir=$(dirname "$(find "$prefix" -name liboutboard.so)")
export PATH="$prefix/bin:$PATH" PKG_CONFIG_PATH="$libdir/pkgconfig" CFLAGS="-Wall -Wextra -Werror"

job() {
    outboard run --agents 2 -n 3 -- "$@" >printed
    [ "$(grep -c 'of 3: the sum is 6, with 0 wrong' printed)" = 3 ]
}

# shellcheck disable=SC2046,SC2086 # Flags are split into words.
{
    cc $CFLAGS "$examples/overlap.c" $(pkg-config --cflags --libs outboard) -o overlap
    echo '#include <outboard.h>
int main() { return outboard_version() != OUTBOARD_VERSION; }' |
        c++ $CFLAGS -pedantic -x c++ - $(pkg-config --cflags --libs outboard) -o version
}
[ "outboard $(pkg-config --modversion outboard)" = "$(outboard --version)" ]
readelf --dynamic overlap | grep -q 'NEEDED.*\[liboutboard\.so\.1\]'
env LD_LIBRARY_PATH="$libdir" ./version
job env LD_LIBRARY_PATH="$libdir" valgrind --quiet --error-exitcode=9 --leak-check=full \
    --show-leak-kinds=definite,indirect,possible --errors-for-leak-kinds=definite,indirect,possible ./overlap

cmake -S "$examples" -B build -Doutboard_DIR="$libdir/cmake/outboard" >/dev/null
cmake --build build >/dev/null
job build/overlap
job build/overlap-static

# The library exports what the header declares, and nothing else.
nm --dynamic --defined-only --just-symbols "$libdir/liboutboard.so" | sort >exported
grep -v '^ *//' "$prefix/include/outboard.h" | grep -o 'outboard_[a-z_]*(' | tr -d '(' | sort | diff - exported
echo "the C example works from $prefix"

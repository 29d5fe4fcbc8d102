Name: outboard
Version: @VERSION@
Release: @REVISION@
Summary: Non-blocking collectives that a DPU runs while the host computes
License: Apache-2.0
# The programs load it at run time, so rpm does not find it by itself.
Requires: libibverbs.so.1()(64bit)

%description
The C library with its header, and the outboard command, which benchmarks,
checks and watches a cluster.

%install
cp -a "%{stage}"/. "%{buildroot}"

%post -p /sbin/ldconfig
%postun -p /sbin/ldconfig

%files
/usr/bin/outboard
/usr/include/outboard.h
/usr/lib64/liboutboard.*
/usr/lib64/liboutboard_mpi.so
/usr/lib64/cmake/outboard
/usr/lib64/pkgconfig/outboard.pc
/usr/share/bash-completion/completions/*
/usr/share/fish/vendor_completions.d/*
/usr/share/zsh/site-functions/*
%doc /usr/share/doc/outboard
%doc /usr/share/man/man1/*

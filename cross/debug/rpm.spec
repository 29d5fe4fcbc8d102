Name: @NAME@-debuginfo
Version: @VERSION@
Release: @REVISION@
Summary: Debug information for @NAME@
License: Apache-2.0
AutoReqProv: no

%description
With it, debuggers and profilers show source lines as well as functions.

%install
cp -a "%{stage}"/. "%{buildroot}"

%files
/usr/lib/debug/.build-id/*

Name: outboard-agent
Version: @VERSION@
Release: @REVISION@
Summary: Daemon that runs collectives for the ranks of its host
License: Apache-2.0
# The programs load it at run time, so rpm does not find it by itself.
Requires: libibverbs.so.1()(64bit)
Requires: systemd
Requires(post,preun): systemd
Recommends: outboard

%description
It runs as a service on a BlueField's Arm cores, or on the host itself.

%install
cp -a "%{stage}"/. "%{buildroot}"

%post
systemd-sysusers outboard.conf
[ "$1" != 1 ] || systemctl --quiet enable outboard-agent.service
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload
    if systemctl --quiet is-enabled outboard-agent.service; then action=restart; else action=try-restart; fi
    # An agent that does not catch SIGUSR2, such as that of release 0.1.0, has no handover and must be drained.
    pid=$(systemctl show --value --property MainPID outboard-agent.service)
    if grep -q -s '^SigCgt:.*[0-7]..$' "/proc/$pid/status"; then
        systemctl stop outboard-agent.service || true
        action=start
    fi
    systemctl "$action" outboard-agent.service || true
fi

%preun
[ "$1" != 0 ] || systemctl --quiet disable --now outboard-agent.service || true

%files
%dir /etc/outboard
%config(noreplace) /etc/outboard/agent.toml
/usr/bin/outboard-agent
/usr/lib/systemd/system/outboard-agent.service
/usr/lib/sysusers.d/outboard.conf
/usr/share/bash-completion/completions/*
/usr/share/fish/vendor_completions.d/*
/usr/share/zsh/site-functions/*
%doc /usr/share/doc/outboard-agent
%doc /usr/share/man/man1/*

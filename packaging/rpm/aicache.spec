# Wraps the tree that scripts/package has laid out, which it names as `tree`.
%global debug_package %{nil}
%global __os_install_post %{nil}
%global _build_id_links none
%global _binary_payload w6.xzdio

Name: aicache
Version: @VERSION@
Release: 1
Summary: FUSE cache that prefetches a training dataset
License: Apache-2.0
Recommends: fuse3

%description
aicache mounts a network directory or an object store, caches it in RAM and
on local disk, and fetches each epoch's samples ahead of the training job.

%install
cp -a %{tree}/. %{buildroot}
mv %{buildroot}/usr/share/zsh/vendor-completions %{buildroot}/usr/share/zsh/site-functions

%files
%dir /etc/aicache
/usr/bin/aicache
/usr/sbin/*
/usr/lib/systemd/system/*
/usr/lib/systemd/system-generators/*
/usr/share/aicache
/usr/share/bash-completion/completions/*
/usr/share/fish/vendor_completions.d/*
/usr/share/zsh/site-functions/*
%doc /usr/share/man/man?/*
%doc /usr/share/doc/aicache
%license /usr/share/licenses/aicache

# The build script sets the variables, and runs nfpm where it has staged the files.
name: weir
arch: ${ARCH}
version: ${PACKAGE_VERSION}
version_schema: none
maintainer: ${MAINTAINER}
section: net
license: Apache-2.0
description: |
  UDP load balancer and WireGuard gateway
  weir balances UDP flows over pools of backends and terminates WireGuard,
  with eBPF and io_uring where the kernel offers them.
suggests: [ethtool, wireguard-tools]
contents:
  - {src: root, dst: /usr, type: tree}
scripts:
  postinstall: debian/postinst
  preremove: debian/prerm
  postremove: debian/postrm

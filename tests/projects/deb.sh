# dpkg-buildpackage makes a Debian package with debhelper, under fakeroot.

prepare() {
    mkdir -p hello/debian
    cd hello
    echo 'int main(void) {}' >hello.c
    printf 'hello:\nclean:\n\trm -f hello\n' >Makefile
    cd debian
    echo 'hello usr/bin' >install
    printf '#!/usr/bin/make -f\n%%:\n\tdh $@\n' >rules
    chmod +x rules
    who='Tester <tester@home.test>'
    printf 'hello (1) unstable; urgency=low\n\n  * First.\n\n -- %s  Thu, 01 Jan 2026 00:00:00 +0000\n' "$who" >changelog
    printf 'Source: hello\nMaintainer: %s\nRules-Requires-Root: binary-targets\nBuild-Depends: debhelper-compat (= 13)\n\n' "$who" >control
    printf 'Package: hello\nArchitecture: any\nDepends: ${shlibs:Depends}\nDescription: greets\n' >>control
}

task() {
    (cd hello && dpkg-buildpackage -us -uc -b >../build.log 2>&1) || { cat build.log >&2; false; }
    dpkg-deb -c hello_1_*.deb | awk '/bin.hello/ { print $1, $2, $6 }'
    dpkg-deb -f hello_1_*.deb Depends | cut -d' ' -f1
}

# shellcheck shell=bash
# Makes what users install, in dist/. Sourced by ./setup.

# The wheel's compiler and libraries. Raise these for each release, since users get no other fixes
# to them. The builds of libcurl and SQLite are those without ICU, which would triple the wheel.
WHEEL_LIBRARIES=("gcc_impl_$CONDA_PLATFORM=14" "sysroot_$CONDA_PLATFORM=2.28" 'libcurl=8.21.0=*_1'
	'libsqlite=3.54.1=*_100' openssl=3.5 jansson=2.15 libevent=2.1 libfuse=3.10 xxhash=0.8 zlib zstd=1.5)

build_wheel() {
	local prefix=$TOOLCHAINS/wheel tools=$TOOLCHAINS/wheel-tools compiler
	install_packages make autoconf automake libtool pkg-config binutils
	toolchain "$prefix" "${WHEEL_LIBRARIES[@]}"
	toolchain "$tools" python=3.12 pip patchelf=0.19
	PIP_ROOT_USER_ACTION=ignore "$tools/bin/python" -m pip install --quiet auditwheel==6.8.2 wheel \
		"$(grep ^build= tests/requirements.txt)" "$(grep ^hatchling= tests/requirements.txt)"
	compiler=$(cached "$prefix"/bin/*-conda-linux-gnu-gcc)
	rm -rf build/wheel dist/*.whl
	CC=$compiler CFLAGS='-O2 -D_FORTIFY_SOURCE=2' LDFLAGS="-s -Wl,-z,relro,-z,now,-rpath,$prefix/lib" \
		PKG_CONFIG_PATH='' PKG_CONFIG_LIBDIR=$prefix/lib/pkgconfig \
		"$tools/bin/python" -m build --no-isolation --outdir build/wheel
	mkdir -p dist
	PATH=$tools/bin:$PATH python release/portable_wheel.py build/wheel/*.whl "$prefix" dist
	cp build/wheel/*.tar.gz dist
}

# The package is for the release of Debian or Ubuntu that builds it.
build_deb() {
	local folder=build/deb/ckptd-$VERSION
	install_build_packages debhelper
	configure_build release
	"${MAKE[@]}" -C build/release distdir
	rm -rf build/deb dist/*.deb
	mkdir -p build/deb dist
	mv "build/release/ckptd-$VERSION" "$folder"
	cp -r release/debian "$folder"
	sed -i "s/^Build-Depends: .*/&, $(needed_libraries | paste -sd,)/" "$folder/debian/control"
	printf 'ckptd (%s) unstable; urgency=medium\n\n  * See CHANGELOG.md.\n\n -- %s  %s\n' "$VERSION" \
		"$(sed -n 's/^Maintainer: //p' release/debian/control)" "$(date -R)" >"$folder/debian/changelog"
	(cd "$folder" && CC=$(cached gcc) DEB_BUILD_OPTIONS="nocheck terse noautodbgsym parallel=$(nproc)" \
		dpkg-buildpackage --build=binary --no-sign)
	mv build/deb/*.deb dist
	ls dist/*.deb
}

# check_packages [PYTEST_OPTION...]: builds everything above, and installs it as users would.
check_packages() {
	((EUID == 0)) || { echo "This makes bare systems to install in, so it needs root." >&2 && return 1; }
	install_build_packages debootstrap git openssl procps util-linux check
	install_python tests/requirements.txt
	install_tools
	build_wheel
	build_deb
	build release
	"${MAKE[@]}" -C build/release distcheck DISTCHECK_CONFIGURE_FLAGS='--quiet CFLAGS=-O0' TESTS=
	toolchain "$TOOLCHAINS/python310" python=3.10 pip
	debian_root "$TOOLCHAINS/debian" bookworm --variant=essential --include=python3-venv,ca-certificates
	TOOLCHAINS=$TOOLCHAINS run_pytest release --numprocesses 0 tests/install/check_packages.py "$@"
}

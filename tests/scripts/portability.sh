# shellcheck shell=bash
# Builds and tests as other distributions and on aarch64. Sourced by ./setup.

DISTROS=(rhel8 rhel9 ubuntu22)

# These go through SQLite, OpenSSL, libcurl and the stand-ins for a newer glibc.
DISTRO_TESTS=(tests/integration/{cli/test_queries,remote/test_s3}.py tests/model/test_{concurrency,mirror_agent}.py)

# install_distro NAME: the distribution's versions, or the nearest below that conda-forge has, in
# three folders since they cannot all be solved together. conda-forge did not build each libcurl with
# the distribution's OpenSSL, so the exact one gives only its headers, and the oldest that suits is run.
install_distro() {
	local base=$TOOLCHAINS/$1 exact=$TOOLCHAINS/$1-exact curl=$TOOLCHAINS/$1-curl
	local gcc=gcc_impl_$CONDA_PLATFORM glibc=sysroot_$CONDA_PLATFORM
	case $1 in
	rhel8)
		toolchain "$base" "$gcc=8.5" "$glibc=2.28" check libfuse=3.9 zlib=1.2.11 openssl=1.1.1k libcurl=7.64.1
		toolchain "$curl" --no-deps libcurl=7.61.1
		toolchain "$exact" --no-deps sqlite=3.26.0 zstd=1.4.4 libevent=2.1.8 jansson=2.14 xxhash=0.8.1
		;;
	rhel9)
		toolchain "$base" "$gcc=11" "$glibc=2.34" check libfuse=3.10 zlib=1.2.11 openssl=3.0.7 libcurl=7.79.1
		toolchain "$curl" --no-deps libcurl=7.76.1
		toolchain "$exact" --no-deps sqlite=3.34.0 zstd=1.5.1 libevent=2.1.12 jansson=2.14 xxhash=0.8.2
		;;
	ubuntu22)
		toolchain "$base" "$gcc=11" "$glibc=2.34" check libfuse=3.10 zlib=1.2.11 openssl=3.0.2 libcurl=7.81.0
		toolchain "$exact" --no-deps sqlite=3.37.1 zstd=1.4.8 libevent=2.1.12 xxhash=0.8.1
		# Only Debian 11 has Ubuntu's Jansson, 2.13.1.
		debian_root "$base-jansson" bullseye --variant=extract --include=libjansson-dev
		cp -a "$base-jansson"/usr/include/jansson* "$exact/include"
		cp -a "$base-jansson"/usr/lib/*/{libjansson.so*,pkgconfig} "$exact/lib"
		sed -i "s|^prefix=.*|prefix=$exact|; s|^libdir=.*|libdir=$exact/lib|" "$exact/lib/pkgconfig/jansson.pc"
		;;
	*)
		echo "The distributions are: ${DISTROS[*]}" >&2
		return 2
		;;
	esac
}

# check_distros [NAME...]. Debian 12's own libraries are those of ./setup test.
check_distros() {
	local name base exact
	(($#)) || set -- "${DISTROS[@]}"
	install_build_packages openssl
	install_python tests/requirements.txt
	install_tools
	for name; do
		install_distro "$name"
		base=$TOOLCHAINS/$name exact=$TOOLCHAINS/$name-exact
		CC="$(echo "$base"/bin/*-conda-linux-gnu-gcc) -I$base-curl/include -I$exact/include -L$exact/lib" \
			LDFLAGS="-Wl,-rpath,$exact/lib:$base/lib" PKG_CONFIG_PATH='' \
			PKG_CONFIG_LIBDIR=$exact/lib/pkgconfig:$base/lib/pkgconfig \
			build "$name" "${CFLAGS:--O1 -D_FORTIFY_SOURCE=2} -Werror=implicit"
		run_unit_tests "$name"
		# These releases of libcurl do not resolve the names under localhost.
		run_pytest "$name" "${DISTRO_TESTS[@]}" -k 'not virtual_host'
	done
}

check_aarch64() {
	local system=$TOOLCHAINS/aarch64 folder=build/aarch64 CONFIGURE_OPTIONS
	local qemu="qemu-aarch64 -L $system"
	install_build_packages gcc-aarch64-linux-gnu qemu-user
	debian_root "$system" bookworm --variant=extract --architectures=arm64 \
		--include="libc6-dev,check,$(needed_libraries | paste -sd,)"
	CONFIGURE_OPTIONS=(--host=aarch64-linux-gnu --with-sysroot="$system")
	rm -f "$folder/ckptd"
	CC="aarch64-linux-gnu-gcc --sysroot=$system" PKG_CONFIG_SYSROOT_DIR=$system PKG_CONFIG_PATH='' \
		PKG_CONFIG_LIBDIR=$system/usr/lib/aarch64-linux-gnu/pkgconfig build aarch64 '-O2 -Werror'

	# The tests start the daemon themselves, and the kernel cannot run it without qemu.
	mv "$folder/ckptd" "$folder/ckptd.aarch64"
	printf '#!/bin/sh\nexec %s %s "$@"\n' "$qemu" "$PWD/$folder/ckptd.aarch64" >"$folder/ckptd"
	chmod +x "$folder/ckptd"
	LOG_COMPILER=$qemu CK_EXCLUDE_TAGS=native CK_TIMEOUT_MULTIPLIER=10 run_unit_tests aarch64
}

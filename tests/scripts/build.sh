# shellcheck shell=bash
# Builds in build/NAME, and checks the tarball. Sourced by ./setup.

VERSION=$(sed -n 's/^AC_INIT(\[ckptd\], \[\(.*\)\])$/\1/p' configure.ac)
MAKE=(make --silent --no-print-directory --jobs "$(nproc)")

# What configure and pytest are run through, if anything.
LAUNCHER=()

CONFIGURE_OPTIONS=()

# cached COMPILER: its command, through ccache if that is here.
cached() {
	if command -v ccache >/dev/null; then echo "ccache $1"; else echo "$1"; fi
}

# configure_build NAME [CFLAGS]: without CFLAGS, a folder that is already configured is kept as it is.
configure_build() {
	local folder=build/$1 cflags=${2:-}
	mkdir -p build
	if [[ ! -x configure ]] && ! autoreconf --install >build/autoreconf.log 2>&1; then
		cat build/autoreconf.log
		return 1
	fi
	if [[ $cflags && $cflags != "$(cat "$folder/cflags" 2>/dev/null)" ]]; then
		rm -rf "$folder"
	fi
	[[ -f $folder/Makefile ]] && return
	mkdir -p "$folder"
	# libtool is a script that runs for every file, and dash takes half of bash's time over it.
	(cd "$folder" && CONFIG_SHELL=/bin/sh "${LAUNCHER[@]}" /bin/sh ../../configure --quiet --sysconfdir=/etc \
		"${CONFIGURE_OPTIONS[@]}" CC="$(cached "${CC:-gcc}")" ${cflags:+"CFLAGS=$cflags"}) || return
	echo "$cflags" >"$folder/cflags"
}

# build NAME [CFLAGS [TARGET...]]
build() {
	configure_build "$1" "${2:-}" || return
	echo "Building in build/$1"
	"${MAKE[@]}" --keep-going -C "build/$1" "${@:3}"
}

run_unit_tests() {
	VERBOSE=1 "${MAKE[@]}" -C "build/$1" check
}

# A tarball with every file builds as the checkout does. `./setup packages` also builds it.
check_tarball() {
	local lacking
	"${MAKE[@]}" -C build/release dist GZIP_ENV=--fast || return
	[[ -e .git ]] || return 0
	lacking=$(git -c core.quotePath=false ls-files | grep -v '^\.git' |
		grep -vxFf <(tar --quoting-style=literal -tf "build/release/ckptd-$VERSION.tar.gz" | cut -d/ -f2-))
	[[ $lacking ]] || return 0
	printf 'Missing from the tarball; list these in a local.mk or in EXTRA_DIST:\n%s\n' "$lacking"
	return 1
}

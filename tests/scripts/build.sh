# shellcheck shell=bash
# Builds in build/NAME, and checks the tarball. Sourced by ./setup.

MAKE=(make --silent --no-print-directory --jobs "$(nproc)")

# What configure and pytest are run through, if anything.
LAUNCHER=()

# build NAME [CFLAGS [TARGET...]]: without CFLAGS, a folder that is already configured is kept as it is.
build() {
	local folder=build/$1 cflags=${2:-} compiler=${CC:-gcc}
	mkdir -p build
	if [[ ! -x configure ]] && ! autoreconf --install >build/autoreconf.log 2>&1; then
		cat build/autoreconf.log
		return 1
	fi
	if [[ $cflags && $cflags != "$(cat "$folder/cflags" 2>/dev/null)" ]]; then
		rm -rf "$folder"
	fi
	if [[ ! -f $folder/Makefile ]]; then
		command -v ccache >/dev/null && compiler="ccache $compiler"
		mkdir -p "$folder"
		(cd "$folder" && "${LAUNCHER[@]}" ../../configure --quiet --sysconfdir=/etc CC="$compiler" \
			${cflags:+"CFLAGS=$cflags"}) || return
		echo "$cflags" >"$folder/cflags"
	fi
	echo "Building in $folder"
	"${MAKE[@]}" --keep-going -C "$folder" "${@:3}"
}

run_unit_tests() {
	VERBOSE=1 "${MAKE[@]}" -C "build/$1" check
}

# The unit tests are compiled, which shows that the tarball has their sources, but not run again.
check_tarball() {
	local lacking
	"${MAKE[@]}" -C build/release distcheck DISTCHECK_CONFIGURE_FLAGS='--quiet CFLAGS=-O0' TESTS= \
		>build/distcheck.log || { tail -n 30 build/distcheck.log && return 1; }
	[[ -e .git ]] || return 0
	lacking=$(git -c core.quotePath=false ls-files | grep -v '^\.git' |
		grep -vxFf <(tar --quoting-style=literal -tf build/release/ckptd-*.tar.gz | cut -d/ -f2-))
	[[ $lacking ]] || return 0
	printf 'Missing from the tarball; list these in a local.mk or in EXTRA_DIST:\n%s\n' "$lacking"
	return 1
}

# shellcheck shell=bash
# Installs what is missing, and touches nothing that is already there. Sourced by ./setup.

CACHE=${XDG_CACHE_HOME:-$HOME/.cache}/ckptd
TEST_ENV=${CKPT_TEST_ENV:-$CACHE/python}
TEST_TOOLS=${CKPT_TEST_TOOLS:-$CACHE/tools}
# shellcheck disable=SC2034 # for release.sh and portability.sh
TOOLCHAINS=$CACHE/toolchains CONDA_PLATFORM=linux-${HOSTTYPE/x86_64/64}
PYTHON=$TEST_ENV/bin/python
CONDA=$(type -P micromamba mamba conda | head -n 1 || true)

# pip compiles nothing here, so each module is compiled at its first import, and must be kept.
unset PYTHONDONTWRITEBYTECODE

install_packages() {
	local missing=() as_root=() package
	if ! command -v apt-get >/dev/null; then
		echo "There is no apt here. Going on as if these were installed: $*" >&2
		return
	fi
	for package; do
		[[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] ||
			missing+=("$package")
	done
	((${#missing[@]})) || return 0
	echo "Installing ${missing[*]}"
	if ((EUID != 0)); then
		# A machine may have sudo and not allow it to this user.
		if ! command -v sudo >/dev/null || ! sudo true; then
			echo "You cannot install them. Have root run this, and then try again:" >&2
			echo "  apt-get update && apt-get install --no-install-recommends ${missing[*]}" >&2
			return 1
		fi
		as_root=(sudo)
	fi
	# One broken source fails the update, though the others may have all that is needed.
	"${as_root[@]}" apt-get -qq update || true
	"${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300 \
		install --no-install-recommends "${missing[@]}" >/dev/null
}

# unpack_packages FOLDER PACKAGE...: for servers, which an install would start on every address.
unpack_packages() {
	local folder=$1 package
	shift
	[[ -d $folder ]] && return
	rm -rf "$folder.draft" && mkdir -p "$folder.draft"
	(cd "$folder.draft" && apt-get -qq download "$@")
	for package in "$folder.draft"/*.deb; do dpkg --extract "$package" "$folder.draft" && rm "$package"; done
	mv "$folder.draft" "$folder"
}

needed_libraries() {
	sed -n 's/^CKPT_NEED(.*\[\(.*\)\])$/\1/p' configure.ac
}

# The compiler, the libraries that configure.ac names, and any packages given.
install_build_packages() {
	local libraries
	mapfile -t libraries < <(needed_libraries)
	install_packages build-essential autoconf automake libtool pkg-config "${libraries[@]}" "$@"
}

install_test_packages() {
	install_build_packages check clang-format clang-tidy shellcheck git groff-base systemd \
		bindfs e2fsprogs fuse3 mount openssl rsync util-linux python3
}

# Where Clang's runtimes are a package of their own, it only recommends them. llvm has the tools
# that name a stack's functions and count covered lines.
install_fuzz_packages() {
	local runtimes
	runtimes=$(apt-cache pkgnames libclang-rt-dev 2>/dev/null || true)
	install_build_packages check clang llvm ${runtimes:+libclang-rt-dev}
}

conda_create() {
	local prefix=$1
	shift
	"$CONDA" create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "$@"
}

# made_with FOLDER ARGUMENT...: whether the folder was finished with these. If not, it is removed.
made_with() {
	[[ $(cat "$1.made" 2>/dev/null) == "${*:2}" && -d $1 ]] && return
	rm -rf "$1" "$1.made"
	mkdir -p "$(dirname "$1")"
	echo "Installing $1"
	return 1
}

# toolchain FOLDER PACKAGE...: a compiler or libraries from conda-forge.
toolchain() {
	made_with "$@" && return
	if [[ ! $CONDA ]]; then
		echo "This needs compilers and libraries from conda-forge: put micromamba, mamba or conda on the PATH." >&2
		echo "'pip install .' and './setup build' need none of them." >&2
		return 1
	fi
	conda_create "$@" || { echo "conda-forge could not provide: ${*:2}" >&2 && return 1; }
	echo "${*:2}" >"$1.made"
}

# debian_root FOLDER RELEASE OPTION...: Debian's packages in a folder, apart from this machine's.
debian_root() {
	local mode=auto
	made_with "$@" && return
	install_packages mmdebstrap debian-archive-keyring
	[[ " $* " == *" --variant=extract "* ]] && mode=chrootless
	mmdebstrap --quiet --mode=$mode "${@:3}" "$2" "$1"
	# A link such as libz.so must stay inside the folder.
	find "$1/usr/lib" -name '*.so' -lname '/*' -exec sh -c 'ln -sfr "$0$(readlink "$1")" "$1"' "$1" {} \;
	echo "${*:2}" >"$1.made"
}

# Whatever asks for a password, apart from install_python, which may run in the background.
install_venv_packages() {
	[[ $CONDA ]] || install_packages python3-venv python3-dev
}

# The pinned frameworks need Python 3.12. An older one gets the newest that run on it.
pins_suit_python() {
	"$PYTHON" -c 'import sys; sys.exit(sys.version_info < (3, 12))'
}

# install_python REQUIREMENTS...
install_python() {
	local stamp=$TEST_ENV/ckptd-requirements.txt wanted
	wanted=$(sed '/^#/d; /^$/d' "$@")
	if [[ -f $stamp ]] && ! grep -qvxFf "$stamp" <<<"$wanted"; then
		return
	fi
	echo "Installing Python packages in $TEST_ENV"
	if [[ ! -x $PYTHON && $CONDA ]]; then
		# PyPI's PyTorch brings gigabytes of CUDA libraries, and conda-forge's does not.
		conda_create "$TEST_ENV" python=3.12 pip \
			"$(sed -n 's/^torch==/pytorch-cpu=/p' <<<"$wanted")" || return
	elif [[ ! -x $PYTHON ]]; then
		install_venv_packages && /usr/bin/python3 -m venv "$TEST_ENV" || return
	fi
	local unpin=
	pins_suit_python || unpin='/^\(ruff\|mypy\)=/!s/==.*//'
	sed "$unpin" <<<"$wanted" |
		PIP_ROOT_USER_ACTION=ignore xargs "$PYTHON" -m pip install --quiet --no-compile || return
	echo "$wanted" >"$stamp"
}

# Julia, an S3 server and rclone, which Debian does not have.
install_tools() {
	[[ -x $TEST_TOOLS/bin/julia && -x $TEST_TOOLS/bin/weed && -x $TEST_TOOLS/bin/rclone ]] && return
	[[ $CONDA ]] && conda_create "$TEST_TOOLS" julia=1.12 seaweedfs=4.18 rclone && return
	# In CI, the tests that need them fail when they skip.
	echo "Julia, SeaweedFS and rclone could not be had from conda-forge."
}

# Last, so that the libraries' own programs in that folder shadow nothing.
PATH=$PATH:$TEST_TOOLS/bin

# What keeps a passing run from being the whole of CI's.
report_gaps() {
	local missing=() gaps=() tool
	for tool in julia weed rclone; do
		command -v "$tool" >/dev/null || missing+=("$tool")
	done
	((${#missing[@]})) && gaps+=("LEFT OUT: every test that needs ${missing[*]}."
		"  They come from conda-forge, if micromamba, mamba or conda is on the PATH.")
	((EUID != 0)) && gaps+=("LEFT OUT: every test that needs root, to switch users or to mount a disk.")
	pins_suit_python || gaps+=("UNPINNED: the frameworks, since Python is older than 3.12.")
	((${#gaps[@]})) || return 0
	local rule='******************************************************************************'
	printf '%s\n' '' "$rule" "${gaps[@]}" "$rule"
}

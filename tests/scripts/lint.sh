# shellcheck shell=bash
# The linters. None needs a build, and none changes a file. Sourced by ./setup.

c_files() {
	find proto daemon client examples tests -name "$1" -not -path 'tests/data/*' -print0
}

lint_format() {
	c_files '*.[ch]' | xargs -0 clang-format --dry-run --Werror
}

lint_tidy() {
	local flags
	read -ra flags < <(sed -n 's/^CKPT_NEED([^,]*, \[\([^] ]*\).*/\1/p' configure.ac | xargs pkg-config --cflags)
	c_files '*.c' | xargs -0 -P "$(nproc)" -I {} clang-tidy --quiet {} -- "${flags[@]}" \
		-std=c11 -D_GNU_SOURCE -DPACKAGE_VERSION='"0"' -DBINDIR='"/bin"' -I. -Iclient/include 2>&1 | sed '/ warnings\? generated\.$/d'
}

lint_shell() {
	shellcheck --external-sources --check-sourced setup .ci/run tests/live/run
}

lint_manuals() {
	! find docs -name '*.[1-8]' -exec groff -man -t -ww -z {} \; 2>&1 | grep .
}

lint_python() {
	local status=0
	"$PYTHON" -m ruff check --quiet || status=1
	"$PYTHON" -m ruff format --quiet --diff || status=1
	"$PYTHON" -m mypy --strict client/python/ckptd || status=1
	return "$status"
}

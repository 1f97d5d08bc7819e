# shellcheck shell=bash
# The stages of ./setup test. A failed one does not stop the rest. Sourced by ./setup.

STAGES=(release unit tarball format shell manuals pytest asan unit-asan pytest-asan fuzz tsan python-lint tidy)
# shellcheck disable=SC2034 # for ./setup lint
LINT_STAGES=(format shell manuals python-lint tidy)
SANITIZE='-fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer'
RELEASE_CFLAGS='-O2 -g -Werror'
LOGS=build/logs

# A sanitizer's usual exit status is 1, which ckpt also gives when it finds something.
export ASAN_OPTIONS=abort_on_error=1 UBSAN_OPTIONS=abort_on_error=1:print_stacktrace=1

run_pytest() {
	local build=$1
	shift
	[[ ${CI:-} == true ]] && set -- -p no_skips "$@"
	CKPT_BUILD=$PWD/build/$build PATH=$TEST_ENV/bin:$PATH "${LAUNCHER[@]}" "$PYTHON" -m pytest \
		--quiet --numprocesses 3 --dist loadfile --timeout 600 --durations 5 "$@"
}

# When pytest-asan is to follow, the tests that it runs are left to it. The slow
# frameworks go first, so that no core is left waiting for one of them at the end.
run_release_pytest() {
	local paths=(tests/python) folder
	for folder in tests/*/; do
		[[ $folder == tests/python/ || $folder == tests/data/ ]] || paths+=("$folder")
	done
	is_chosen pytest-asan && paths+=(-m 'not sanitized')
	run_pytest release --no-loadscope-reorder "${paths[@]}"
}

# GCC 12's ThreadSanitizer cannot start where addresses are as random as newer kernels make them.
with_fixed_addresses() {
	local LAUNCHER=(setarch --addr-no-randomize)
	"${LAUNCHER[@]}" true 2>/dev/null || LAUNCHER=()
	"$@"
}

stage() {
	case $1 in
	environment) install_python tests/requirements.txt && install_tools ;;
	release) build release "$RELEASE_CFLAGS" ;;
	asan) build asan "-O1 -g1 $SANITIZE" ;;
	fuzz-build) build_fuzzer ;;
	tsan-build) with_fixed_addresses build tsan '-O1 -g1 -fsanitize=thread' ckptd tests/model/actor ;;
	unit) build release && run_unit_tests release ;;
	unit-asan) stage asan && CK_TIMEOUT_MULTIPLIER=4 run_unit_tests asan ;;
	fuzz) fuzz_briefly ;;
	tarball) configure_build release && check_tarball ;;
	format) lint_format ;;
	shell) lint_shell ;;
	manuals) lint_manuals ;;
	tidy) lint_tidy ;;
	python-lint) lint_python ;;
	pytest) build release && run_release_pytest ;;
	pytest-asan) stage asan && run_pytest asan tests/model tests/integration -m sanitized ;;
	tsan) stage tsan-build && with_fixed_addresses run_pytest tsan tests/model --numprocesses 0 -m sanitized ;;
	esac
}

timed_stage() {
	local began=$SECONDS result=ok
	printf '\n==== %s\n' "$1"
	stage "$1" || result=FAILED
	printf '%-12s %4d s  %s\n' "$1" $((SECONDS - began)) "$result" | tee -a "$LOGS/summary"
}

# Tests spend much of their time waiting for a disk, a server or each other. So downloads, builds
# and linters run behind them, at a lower priority, and keep every core busy.
declare -A behind

# start_behind STAGE NICENESS. Job control gives the stage a process group, by which it can be ended.
start_behind() {
	set -m
	(renice -n "$2" -p "$BASHPID" >/dev/null && timed_stage "$1") </dev/null >"$LOGS/$1" 2>&1 &
	set +m
	behind[$1]=$!
}

end_behind() {
	local group
	for group in "${behind[@]}"; do kill -- "-$group" 2>/dev/null || true; done
}

finish_behind() {
	[[ ${behind[$1]:-} ]] || return 0
	kill -0 "${behind[$1]}" 2>/dev/null && printf '\nWaiting for %s, which logs to %s\n' "$1" "$LOGS/$1"
	wait "${behind[$1]}"
	cat "$LOGS/$1"
	unset "behind[$1]"
}

is_chosen() {
	[[ " ${chosen[*]} " == *" $1 "* ]]
}

# run_stages [STAGE...]
run_stages() {
	local name
	(($#)) || set -- "${STAGES[@]}"
	for name; do
		[[ " ${STAGES[*]} " == *" $name "* ]] && continue
		echo "The stages are: ${STAGES[*]}"
		[[ $name == --list ]] && return
		return 2
	done

	local chosen=("$@")
	trap end_behind EXIT
	rm -rf "$LOGS"
	mkdir -p "$LOGS"
	install_venv_packages
	[[ " $*" == *" py"* ]] || is_chosen tsan && start_behind environment 0
	install_test_packages
	is_chosen fuzz && install_fuzz_packages
	is_chosen tidy && start_behind tidy 19

	# The builds share configure and Makefile.in, so one of them brings those up to date first.
	if is_chosen release && configure_build release "$RELEASE_CFLAGS" && "${MAKE[@]}" -C build/release Makefile; then
		is_chosen asan && start_behind asan 10
		is_chosen fuzz && start_behind fuzz-build 10
		is_chosen tsan && start_behind tsan-build 10
	fi
	for name; do
		if [[ ${behind[environment]:-} && ($name == py* || $name == tsan) ]]; then
			finish_behind environment
			is_chosen python-lint && start_behind python-lint 19
		fi
		finish_behind "$name-build"
		[[ $name == *-asan ]] && finish_behind asan
		if [[ ${behind[$name]:-} ]]; then
			finish_behind "$name"
		elif [[ ! -f $LOGS/$name ]]; then
			timed_stage "$name"
		fi
	done

	printf '\n==== %d s in all\n' "$SECONDS"
	cat "$LOGS/summary"
	is_chosen pytest && report_gaps
	! grep -q FAILED "$LOGS/summary"
}

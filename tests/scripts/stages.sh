# shellcheck shell=bash
# The stages of ./setup test. A failed one does not stop the rest. Sourced by ./setup.

STAGES=(release asan unit unit-asan fuzz tarball format shell manuals python-lint pytest pytest-asan tsan tidy)
# shellcheck disable=SC2034 # for ./setup lint
LINT_STAGES=(format shell manuals python-lint tidy)
SANITIZE='-fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer'
LOGS=build/logs

# These start hundreds of processes, each slow under ASan, over code that other tests reach too.
UNSANITIZED=(--ignore=tests/integration/{inspect/test_samples,cli/test_usage}.py)
# And these cap memory below what ASan maps.
UNSANITIZED+=(--ignore=tests/integration/{daemon/test_limits,files/test_file_budgets}.py)
# These load libckpt into Python, which has no sanitizer's runtime.
IN_PYTHON=(--ignore=tests/model/test_{histories,mirror_histories,mirror_agent}.py)
IN_PYTHON+=(--deselect=tests/integration/inspect/test_whole.py::test_partly_read_file_is_stored_but_does_not_load)

# A sanitizer's usual exit status is 1, which ckpt also gives when it finds something.
export ASAN_OPTIONS=abort_on_error=1 UBSAN_OPTIONS=abort_on_error=1:print_stacktrace=1

run_pytest() {
	local build=$1
	shift
	[[ ${CI:-} == true ]] && set -- -p no_skips "$@"
	CKPT_BUILD=$PWD/build/$build PATH=$TEST_ENV/bin:$PATH "${LAUNCHER[@]}" "$PYTHON" -m pytest \
		--quiet --numprocesses 3 --dist loadfile --timeout 600 --durations 5 "$@"
}

run_tsan() {
	# GCC 12's ThreadSanitizer cannot start where addresses are as random as newer kernels make them.
	local LAUNCHER=(setarch --addr-no-randomize)
	"${LAUNCHER[@]}" true 2>/dev/null || LAUNCHER=()
	build tsan '-O1 -g1 -fsanitize=thread' ckptd tests/model/actor &&
		run_pytest tsan tests/model --numprocesses 0 "${IN_PYTHON[@]}"
}

stage() {
	case $1 in
	environment) install_python tests/requirements.txt && install_tools ;;
	release) build release '-O2 -g -Werror' ;;
	asan) build asan "-O1 -g1 $SANITIZE" ;;
	unit) build release && run_unit_tests release ;;
	unit-asan) stage asan && CK_TIMEOUT_MULTIPLIER=4 run_unit_tests asan ;;
	fuzz) fuzz_briefly ;;
	tarball) build release && check_tarball ;;
	format) lint_format ;;
	shell) lint_shell ;;
	manuals) lint_manuals ;;
	tidy) lint_tidy ;;
	python-lint) lint_python ;;
	pytest) build release && run_pytest release ;;
	pytest-asan) stage asan && run_pytest asan tests/integration tests/model "${UNSANITIZED[@]}" "${IN_PYTHON[@]}" ;;
	tsan) run_tsan ;;
	esac
}

timed_stage() {
	local began=$SECONDS result=ok
	printf '\n==== %s\n' "$1"
	stage "$1" || result=FAILED
	printf '%-12s %4d s  %s\n' "$1" $((SECONDS - began)) "$result" | tee -a "$LOGS/summary"
}

# Downloads and clang-tidy run behind the other stages, to use the time that those spend waiting.
declare -A behind

start_behind() {
	timed_stage "$1" >"$LOGS/$1" 2>&1 &
	behind[$1]=$!
}

finish_behind() {
	[[ ${behind[$1]:-} ]] || return 0
	kill -0 "${behind[$1]}" 2>/dev/null && printf '\nWaiting for %s, which logs to %s\n' "$1" "$LOGS/$1"
	wait "${behind[$1]}"
	cat "$LOGS/$1"
	behind[$1]=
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

	install_test_packages
	[[ " $* " == *" fuzz "* ]] && install_fuzz_packages
	install_venv_packages
	rm -rf "$LOGS"
	mkdir -p "$LOGS"
	[[ " $*" == *" py"* || " $*" == *" tsan"* ]] && start_behind environment
	[[ " $* " == *" tidy "* ]] && start_behind tidy
	for name; do
		[[ $name == py* || $name == tsan ]] && finish_behind environment
		if [[ $name == tidy ]]; then finish_behind tidy; else timed_stage "$name"; fi
	done

	printf '\n==== %d s in all\n' "$SECONDS"
	cat "$LOGS/summary"
	[[ " $* " == *" pytest "* ]] && report_gaps
	! grep -q FAILED "$LOGS/summary"
}

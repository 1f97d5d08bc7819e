# shellcheck shell=bash
# Builds and runs the targets of tests/fuzz. Sourced by ./setup.

FUZZ=build/fuzz
FUZZER=$FUZZ/tests/fuzz/fuzz

# The release build has the warnings; under a sanitizer Clang adds one for each loop that it cannot
# vectorise.
build_fuzzer() {
	local fuzzing='-fsanitize=fuzzer-no-link -DFUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION'
	CC=clang build fuzz "-O1 -gline-tables-only -w $SANITIZE $fuzzing" tests/fuzz/fuzz
}

# fuzz_target CORPUS OPTION TARGET. Leaks are looked for only at the exit: after each input, the
# threads of `frame` would look like one.
fuzz_target() {
	local corpus=$1/$3 log=$FUZZ/logs/$3 run=("$FUZZER" "--target=$3")
	mkdir -p "$corpus"
	if { "${run[@]}" "--seed-into=$corpus" &&
		"${run[@]}" "$2" "-seed=$FUZZ_SEED" -timeout=60 -detect_leaks=0 \
			"-artifact_prefix=$log-" "$corpus"; } >"$log" 2>&1; then
		printf '%-12s %s\n' "$3" "$(grep -a '^Done ' "$log")"
		return
	fi
	printf '%s FAILED:\n%s\n' "$3" "$(grep -av '^#[0-9]' "$log" | head -n 100)"
	sed -n "s|.*Test unit written to |To repeat it: ${run[*]} |p" "$log"
	return 1
}

# fuzz_targets CORPUS OPTION [TARGET...]. The stores lie in memory, where a sync costs nothing.
fuzz_targets() {
	local corpus=$1 option=$2 scratch status=0
	shift 2
	scratch=$(mktemp -d -p /dev/shm 2>/dev/null || mktemp -d)
	mkdir -p "$FUZZ/logs"
	export -f fuzz_target
	if (($#)); then printf '%s\n' "$@"; else "$FUZZER" --list; fi |
		FUZZ=$FUZZ FUZZER=$FUZZER TMPDIR=$scratch xargs -P "$(nproc)" -n 1 \
			bash -c 'fuzz_target "$@"' fuzz "$corpus" "$option" || status=1
	rm -rf "$scratch"
	return "$status"
}

# From the seeds alone, and with one seed for the mutations unless another is given.
fuzz_briefly() {
	build_fuzzer || return
	rm -rf "$FUZZ/brief"
	echo "CKPT_TEST_SEED=${CKPT_TEST_SEED:-1}"
	FUZZ_SEED=${CKPT_TEST_SEED:-1} fuzz_targets "$FUZZ/brief" -runs=2000
}

# fuzz_at_length [--list | TARGET...]. With a seed of 0, libFuzzer picks one and logs it.
fuzz_at_length() {
	build_fuzzer
	if [[ ${1:-} == --list ]]; then
		"$FUZZER" --list
	else
		FUZZ_SEED=${CKPT_TEST_SEED:-0} fuzz_targets "$FUZZ/corpus" \
			"-max_total_time=${CKPT_FUZZ_SECONDS:-300}" "$@"
	fi
}

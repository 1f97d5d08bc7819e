# shellcheck shell=bash
# Runs the frameworks' tests on the oldest releases that ckptd supports. Sourced by ./setup.

# run_oldest [PYTEST_ARGUMENT...]
run_oldest() {
	# The functions called below see these in place of the usual environment's.
	local TEST_ENV=${CKPT_OLDEST_ENV:-$CACHE/oldest}
	local PYTHON=$TEST_ENV/bin/python pins=tests/requirements-oldest.txt
	install_build_packages
	install_venv_packages
	if [[ ! -x $PYTHON && $CONDA ]]; then
		# PyPI's PyTorch brings gigabytes of CUDA libraries, and conda-forge's does not.
		conda_create "$TEST_ENV" python=3.10 pip \
			"$(sed -n 's/^torch==/pytorch-cpu=/p' "$pins")" "$(grep '^numpy==' "$pins")"
	elif [[ ! -x $PYTHON ]]; then
		/usr/bin/python3 -m venv "$TEST_ENV"
	fi
	PIP_ROOT_USER_ACTION=ignore "$PYTHON" -m pip install --quiet --no-compile --requirement "$pins"
	build release
	(($#)) || set -- tests/python/{adapters,arrays,inspect,ranks,tree,test_{runs,training}.py}
	run_pytest release "$@"
}

# Not one of TESTS: test_concurrency.py runs many of it.
EXTRA_DIST += tests/model/cluster.py \
	tests/model/family_tree.py tests/model/model.py tests/model/test_concurrency.py \
	tests/model/test_histories.py tests/model/test_mirror_agent.py \
	tests/model/test_mirror_histories.py tests/model/test_model.py
noinst_PROGRAMS += tests/model/actor
tests_model_actor_SOURCES = tests/model/actor.c tests/model/actor.h tests/model/content.c \
	tests/model/content.h tests/model/journal.c tests/model/journal.h tests/model/trainer.c \
	tests/model/visitor.c
tests_model_actor_LDADD = $(whole_client)

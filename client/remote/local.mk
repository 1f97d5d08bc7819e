noinst_LTLIBRARIES += client/remote/libremote.la
client_remote_libremote_la_LIBADD = $(CRYPTO_LIBS) $(CURL_LIBS) $(JANSSON_LIBS)
client_remote_libremote_la_SOURCES = \
	client/remote/attempt.c client/remote/attempt.h \
	client/remote/commit.c client/remote/commit.h \
	client/remote/hold.c client/remote/hold.h \
	client/remote/workers.c client/remote/workers.h \
	client/remote/lookup.c client/remote/lookup.h \
	client/remote/marks.c client/remote/marks.h \
	client/remote/mount.c client/remote/mount.h \
	client/remote/notice.c client/remote/notice.h \
	client/remote/objects.c client/remote/objects.h \
	client/remote/part_object.c client/remote/part_object.h \
	client/remote/remote.c client/remote/remote.h \
	client/remote/remote_folder.c \
	client/remote/revise.c client/remote/revise.h \
	client/remote/sha256.c client/remote/sha256.h \
	client/remote/survey.c client/remote/survey.h \
	client/remote/sweep.c client/remote/sweep.h \
	client/remote/tags.c client/remote/tags.h \
	client/remote/s3/aws_profile.c client/remote/s3/aws_profile.h \
	client/remote/s3/credential_chain.c \
	client/remote/s3/credential_fetch.c \
	client/remote/s3/credential_process.c \
	client/remote/s3/credential_source.h \
	client/remote/s3/credentials.c client/remote/s3/credentials.h \
	client/remote/s3/http.c client/remote/s3/http.h \
	client/remote/s3/http_reply.c \
	client/remote/s3/s3.c client/remote/s3/s3.h \
	client/remote/s3/s3_call.c \
	client/remote/s3/s3_put.c \
	client/remote/s3/s3_settings.c client/remote/s3/s3_settings.h \
	client/remote/s3/s3_sign.c client/remote/s3/s3_sign.h \
	client/remote/s3/xml.c client/remote/s3/xml.h

# Push and pull. They are apart from the rest since only they talk to a daemon.
noinst_LTLIBRARIES += client/remote/libtransfer.la
client_remote_libtransfer_la_SOURCES = \
	client/remote/remotes.c \
	client/remote/transfer/fetch.c client/remote/transfer/fetch.h \
	client/remote/transfer/records.c client/remote/transfer/records.h \
	client/remote/transfer/parts_remote.c \
	client/remote/transfer/pull.c \
	client/remote/transfer/push.c \
	client/remote/transfer/share.c client/remote/transfer/share.h \
	client/remote/transfer/verify.c \
	client/remote/transfer/transfer.c client/remote/transfer/transfer.h

AC_PREREQ([2.69])
AC_INIT([ckptd], [0.2.0])
AC_CONFIG_SRCDIR([proto/frame.h])
AC_CONFIG_AUX_DIR([build-aux])
AC_CONFIG_MACRO_DIR([m4])
AM_INIT_AUTOMAKE([1.15 foreign subdir-objects tar-pax -Wall -Wno-portability])
AM_SILENT_RULES([yes])

AC_PROG_CC
AM_PROG_AR
AC_PROG_SED
LT_INIT([disable-static pic-only])
PKG_PROG_PKG_CONFIG
AS_IF([test -z "$PKG_CONFIG"],
  [AC_MSG_ERROR([pkg-config is missing; on Debian or Ubuntu: apt install pkg-config])])

AC_C_BIGENDIAN([AC_MSG_ERROR([ckptd needs a little-endian machine])])
AC_CHECK_SIZEOF([size_t])
AS_IF([test "$ac_cv_sizeof_size_t" != 8], [AC_MSG_ERROR([ckptd needs a 64-bit machine])])

# CKPT_NEED(VARIABLE, pkg-config module, Red Hat package, Debian package)
# `./setup distros` builds and tests on these minimums.
AC_DEFUN([CKPT_NEED], [PKG_CHECK_MODULES([$1], [$2], [],
  [AC_MSG_ERROR([$2 is missing; apt install $4, or dnf install $3])])])
CKPT_NEED([EVENT], [libevent_core >= 2.1.8], [libevent-devel], [libevent-dev])
CKPT_NEED([SQLITE], [sqlite3 >= 3.26], [sqlite-devel], [libsqlite3-dev])
CKPT_NEED([ZSTD], [libzstd >= 1.4.4], [libzstd-devel], [libzstd-dev])
CKPT_NEED([CRYPTO], [libcrypto >= 1.1.1], [openssl-devel], [libssl-dev])
CKPT_NEED([XXHASH], [libxxhash >= 0.8], [xxhash-devel], [libxxhash-dev])
CKPT_NEED([JANSSON], [jansson >= 2.13], [jansson-devel], [libjansson-dev])
CKPT_NEED([CURL], [libcurl >= 7.61.1], [libcurl-devel], [libcurl4-openssl-dev])
CKPT_NEED([ZLIB], [zlib >= 1.2.11], [zlib-devel], [zlib1g-dev])
CKPT_NEED([FUSE], [fuse3 >= 3.2], [fuse3-devel], [libfuse3-dev])

AC_CHECK_FUNC([statx], [], [AC_MSG_ERROR([ckptd needs glibc 2.28 or newer])])
AC_CHECK_DECL([MADV_POPULATE_WRITE], [], [OLD_GLIBC='-include $(top_srcdir)/proto/old_glibc.h'],
  [[#include <sys/mman.h>]])
AC_CHECK_FUNC([closefrom], [], [OLD_GLIBC='-include $(top_srcdir)/proto/old_glibc.h'])
AC_SUBST([OLD_GLIBC])

# A missing symbol should fail the link, and not the loading of a library. Clang's sanitizers leave
# their own symbols for the program to define.
AS_CASE(["$CC $CFLAGS $LDFLAGS"], [*-fsanitize*], [NO_UNDEFINED=], [NO_UNDEFINED=-Wl,-z,defs])
AC_SUBST([NO_UNDEFINED])

PKG_CHECK_MODULES([CHECK], [check >= 0.15], [have_check=yes], [have_check=no])
AM_CONDITIONAL([HAVE_CHECK], [test "$have_check" = yes])

AC_CONFIG_FILES([Makefile])
AC_OUTPUT

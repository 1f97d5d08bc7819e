# systemd searches both folders under /usr and under /usr/local.
systemdsystemunitdir = $(prefix)/lib/systemd/system
sysusersdir = $(prefix)/lib/sysusers.d

dist_systemdsystemunit_DATA = systemd/ckptd.socket systemd/ckptd-prune.timer systemd/ckptd-scrub.timer
dist_sysusers_DATA = systemd/sysusers/ckptd.conf
dist_doc_DATA = README.md systemd/ckptd.conf systemd/ckptd.cron
dist_man_MANS += docs/man/ckptd.8

services = ckptd.service ckptd-prune.service ckptd-scrub.service
EXTRA_DIST += systemd/ckptd.service.in systemd/ckptd-prune.service.in systemd/ckptd-scrub.service.in

# Paths go into the services as they are installed, so `make install prefix=DIR` is right too.
# An operator's configuration is never replaced, and never removed once it has been edited.
install-data-local:
	$(MKDIR_P) '$(DESTDIR)$(systemdsystemunitdir)' '$(DESTDIR)$(sysconfdir)'
	for unit in $(services); do \
		target='$(DESTDIR)$(systemdsystemunitdir)'/$$unit; \
		$(SED) -e 's|@bindir[@]|$(bindir)|g' -e 's|@sysconfdir[@]|$(sysconfdir)|g' \
			$(srcdir)/systemd/$$unit.in >"$$target" && chmod 644 "$$target" || exit; \
	done
	test -e '$(DESTDIR)$(sysconfdir)/ckptd.conf' || \
		$(INSTALL_DATA) $(srcdir)/systemd/ckptd.conf '$(DESTDIR)$(sysconfdir)/ckptd.conf'

uninstall-local:
	for unit in $(services); do rm -f '$(DESTDIR)$(systemdsystemunitdir)'/$$unit; done
	if cmp -s $(srcdir)/systemd/ckptd.conf '$(DESTDIR)$(sysconfdir)/ckptd.conf'; then \
		rm -f '$(DESTDIR)$(sysconfdir)/ckptd.conf'; \
	fi

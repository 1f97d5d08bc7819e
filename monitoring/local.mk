dist_pkgdata_DATA = monitoring/alerts.yml monitoring/dashboard.json

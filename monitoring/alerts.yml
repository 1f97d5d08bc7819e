# Prometheus alert rules for ckptd. Name this file under rule_files in prometheus.yml.
# The metrics are those of `ckpt status --prometheus`; docs/monitoring.md describes them.
groups:
  - name: ckptd
    rules:
      - alert: CkptdSilent
        # The exporter goes on serving the last file that was written.
        expr: time() - ckptd_status_timestamp_seconds > 600
        labels: { severity: critical }
        annotations:
          summary: "ckptd on {{ $labels.instance }} has not answered for 10 minutes. See `systemctl status ckptd`."

      - alert: CkptdWarning
        expr: ckptd_warnings > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "ckptd on {{ $labels.instance }} has a warning. See `ckpt status`."

      - alert: CkptdStoreFilling
        expr: >-
          (ckptd_free_bytes - ckptd_min_free_bytes) / ckptd_disk_bytes < 0.1
          or 1 - ckptd_stored_bytes / (ckptd_max_size_bytes > 0) < 0.1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "Less than a tenth is left for saves on {{ $labels.instance }}. See `ckpt du`."

      - alert: CkptdSavesFailing
        # The second half is for a user whose very first save fails. A job that is cancelled
        # abandons its save, which is no fault.
        expr: >-
          increase(ckptd_owner_saves_failed_total{cause!="abandoned"}[15m]) > 0
          or (ckptd_owner_saves_failed_total{cause!="abandoned"} > 0
              unless ckptd_owner_saves_failed_total offset 15m)
        labels: { severity: warning }
        annotations:
          summary: "Saves of {{ $labels.owner }} on {{ $labels.instance }} fail: {{ $labels.cause }}. See `journalctl -u ckptd`."

      - alert: CkptdSaveStuck
        expr: ckptd_oldest_save_age_seconds > 1800
        labels: { severity: warning }
        annotations:
          summary: "A save on {{ $labels.instance }} has taken over 30 minutes. See `ckpt status`."

      - alert: CkptdRunDamaged
        expr: ckptd_run_damaged == 1
        labels: { severity: critical }
        annotations:
          summary: "Run {{ $labels.run }} of {{ $labels.owner }} on {{ $labels.instance }} is damaged. See `ckpt verify`."

      - alert: CkptdRunDiverged
        # A run that diverged and was left so stops alerting after a day.
        expr: ckptd_run_diverged == 1 and time() - ckptd_run_last_durable_timestamp_seconds < 86400
        labels: { severity: warning }
        annotations:
          summary: "Run {{ $labels.run }} of {{ $labels.owner }} on {{ $labels.instance }} has diverged. See `ckpt doctor`."

      - alert: CkptdRunStalled
        expr: ckptd_run_stalled == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Run {{ $labels.run }} of {{ $labels.owner }} on {{ $labels.instance }} has a job, which has stopped saving."

      - alert: CkptdMirrorBehind
        # A run that has no mirror at all is on the dashboard, and raises no alert.
        expr: ckptd_run_unmirrored == 1 and ckptd_run_unmirrored_checkpoints > 0
        labels: { severity: warning }
        annotations:
          summary: "The mirror of run {{ $labels.run }} of {{ $labels.owner }} on {{ $labels.instance }} is an hour behind. See `ckpt mirror`."

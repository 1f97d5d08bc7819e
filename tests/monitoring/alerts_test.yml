# For `promtool test rules`. Each alert is seen to fire, and to stay quiet.
rule_files: [../../monitoring/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - { series: 'ckptd_status_timestamp_seconds{instance="n"}', values: "0x30" }
      - { series: 'ckptd_status_timestamp_seconds{instance="well"}', values: "0+60x30" }
    alert_rule_test:
      - { alertname: CkptdSilent, eval_time: 9m }
      - alertname: CkptdSilent
        eval_time: 11m
        exp_alerts:
          - exp_labels: { instance: n, severity: critical }
            exp_annotations: { summary: "ckptd on n has not answered for 10 minutes. See `systemctl status ckptd`." }

  - interval: 1m
    input_series:
      - { series: 'ckptd_warnings{instance="n"}', values: "1x30" }
      - { series: 'ckptd_warnings{instance="well"}', values: "0x30" }
    alert_rule_test:
      - { alertname: CkptdWarning, eval_time: 9m }
      - alertname: CkptdWarning
        eval_time: 11m
        exp_alerts:
          - exp_labels: { instance: n, severity: warning }
            exp_annotations: { summary: "ckptd on n has a warning. See `ckpt status`." }

  - interval: 1m
    input_series:
      - { series: 'ckptd_free_bytes{instance="disk"}', values: "14x30" }
      - { series: 'ckptd_min_free_bytes{instance="disk"}', values: "5x30" }
      - { series: 'ckptd_disk_bytes{instance="disk"}', values: "100x30" }
      - { series: 'ckptd_stored_bytes{instance="disk"}', values: "1x30" }
      - { series: 'ckptd_max_size_bytes{instance="disk"}', values: "0x30" }
      - { series: 'ckptd_free_bytes{instance="limit"}', values: "50x30" }
      - { series: 'ckptd_min_free_bytes{instance="limit"}', values: "5x30" }
      - { series: 'ckptd_disk_bytes{instance="limit"}', values: "100x30" }
      - { series: 'ckptd_stored_bytes{instance="limit"}', values: "19x30" }
      - { series: 'ckptd_max_size_bytes{instance="limit"}', values: "20x30" }
      - { series: 'ckptd_free_bytes{instance="well"}', values: "16x30" }
      - { series: 'ckptd_min_free_bytes{instance="well"}', values: "5x30" }
      - { series: 'ckptd_disk_bytes{instance="well"}', values: "100x30" }
      - { series: 'ckptd_stored_bytes{instance="well"}', values: "50x30" }
      - { series: 'ckptd_max_size_bytes{instance="well"}', values: "0x30" }
    alert_rule_test:
      - { alertname: CkptdStoreFilling, eval_time: 14m }
      - alertname: CkptdStoreFilling
        eval_time: 16m
        exp_alerts:
          - exp_labels: { instance: disk, severity: warning }
            exp_annotations: { summary: "Less than a tenth is left for saves on disk. See `ckpt du`." }
          - exp_labels: { instance: limit, severity: warning }
            exp_annotations: { summary: "Less than a tenth is left for saves on limit. See `ckpt du`." }

  - interval: 1m
    input_series:
      - { series: 'ckptd_owner_saves_failed_total{instance="n",owner="al",cause="full"}', values: "0x20 1x40" }
      - { series: 'ckptd_owner_saves_failed_total{instance="n",owner="new",cause="full"}', values: "_x20 1x40" }
      - { series: 'ckptd_owner_saves_failed_total{instance="n",owner="al",cause="abandoned"}', values: "0+1x60" }
    alert_rule_test:
      - { alertname: CkptdSavesFailing, eval_time: 19m }
      - alertname: CkptdSavesFailing
        eval_time: 25m
        exp_alerts:
          - exp_labels: { instance: n, owner: al, cause: full, severity: warning }
            exp_annotations: { summary: "Saves of al on n fail: full. See `journalctl -u ckptd`." }
          - exp_labels: { instance: n, owner: new, cause: full, severity: warning }
            exp_annotations: { summary: "Saves of new on n fail: full. See `journalctl -u ckptd`." }
      - { alertname: CkptdSavesFailing, eval_time: 40m }

  - interval: 1m
    input_series:
      - { series: 'ckptd_oldest_save_age_seconds{instance="n"}', values: "0+60x40" }
    alert_rule_test:
      - { alertname: CkptdSaveStuck, eval_time: 29m }
      - alertname: CkptdSaveStuck
        eval_time: 31m
        exp_alerts:
          - exp_labels: { instance: n, severity: warning }
            exp_annotations: { summary: "A save on n has taken over 30 minutes. See `ckpt status`." }

  - interval: 1m
    input_series:
      - { series: 'ckptd_run_damaged{instance="n",owner="al",run="gpt"}', values: "0 1" }
    alert_rule_test:
      - { alertname: CkptdRunDamaged, eval_time: 0m }
      - alertname: CkptdRunDamaged
        eval_time: 1m
        exp_alerts:
          - exp_labels: { instance: n, owner: al, run: gpt, severity: critical }
            exp_annotations: { summary: "Run gpt of al on n is damaged. See `ckpt verify`." }

  - interval: 1m
    input_series:
      - { series: 'ckptd_run_diverged{instance="n",owner="al",run="gpt"}', values: "0 1" }
      - { series: 'ckptd_run_last_durable_timestamp_seconds{instance="n",owner="al",run="gpt"}', values: "0 0" }
      - { series: 'ckptd_run_diverged{instance="n",owner="al",run="old"}', values: "1 1" }
      - { series: 'ckptd_run_last_durable_timestamp_seconds{instance="n",owner="al",run="old"}', values: "-90000 -90000" }
    alert_rule_test:
      - { alertname: CkptdRunDiverged, eval_time: 0m }
      - alertname: CkptdRunDiverged
        eval_time: 1m
        exp_alerts:
          - exp_labels: { instance: n, owner: al, run: gpt, severity: warning }
            exp_annotations: { summary: "Run gpt of al on n has diverged. See `ckpt doctor`." }

  - interval: 1m
    input_series:
      - { series: 'ckptd_run_stalled{instance="n",owner="al",run="gpt"}', values: "1x10" }
      - { series: 'ckptd_run_stalled{instance="n",owner="al",run="well"}', values: "0x10" }
    alert_rule_test:
      - { alertname: CkptdRunStalled, eval_time: 4m }
      - alertname: CkptdRunStalled
        eval_time: 6m
        exp_alerts:
          - exp_labels: { instance: n, owner: al, run: gpt, severity: warning }
            exp_annotations: { summary: "Run gpt of al on n has a job, which has stopped saving." }

  - interval: 1m
    input_series:
      - { series: 'ckptd_run_unmirrored{instance="n",owner="al",run="gpt"}', values: "0 1" }
      - { series: 'ckptd_run_unmirrored_checkpoints{instance="n",owner="al",run="gpt"}', values: "2 2" }
      - { series: 'ckptd_run_unmirrored{instance="n",owner="al",run="no mirror"}', values: "1 1" }
    alert_rule_test:
      - { alertname: CkptdMirrorBehind, eval_time: 0m }
      - alertname: CkptdMirrorBehind
        eval_time: 1m
        exp_alerts:
          - exp_labels: { instance: n, owner: al, run: gpt, severity: warning }
            exp_annotations: { summary: "The mirror of run gpt of al on n is an hour behind. See `ckpt mirror`." }

# The rules and the dashboard require the job name tallygate.
global:
  scrape_interval: 15s
rule_files: [alerts.yml]
scrape_configs:
  - job_name: tallygate
    # Every pod of deploy/kubernetes. Elsewhere, list each process's --listen under static_configs.
    dns_sd_configs:
      - {names: [pods.tallygate.svc.cluster.local], type: A, port: 8080}

# For development: alerts show in Alertmanager's own page, and go nowhere else.
route:
  receiver: nobody
  group_by: [alertname, tenant, release]
receivers:
  - name: nobody

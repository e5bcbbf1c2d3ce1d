apiVersion: 1
providers:
  - name: gradwatch
    folder: gradwatch
    type: file
    options: { path: /etc/grafana/gradwatch }

# The whole stack on one Linux machine, all of it on loopback. Jobs on the machine report with
# GRADWATCH_ADDRESS=127.0.0.1:19471, and Grafana is at http://127.0.0.1:3000.
#   docker compose -f deploy/compose.yml up
name: gradwatch

x-service: &service
  network_mode: host
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  gradwatch:
    <<: *service
    image: gradwatch:0.3.0
    build: { context: .., dockerfile: deploy/Dockerfile }
    command: [serve, "--listen=127.0.0.1:19471", "--alertmanager=http://127.0.0.1:9093"]
    read_only: true
    volumes: ["gradwatch:/var/lib/gradwatch"]

  prometheus:
    <<: *service
    image: prom/prometheus:v2.53.0
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --web.listen-address=127.0.0.1:9090
    volumes: ["./prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]

  alertmanager:
    <<: *service
    image: prom/alertmanager:v0.27.0
    command:
      - --config.file=/etc/alertmanager/alertmanager.yml
      - --storage.path=/alertmanager
      - --web.listen-address=127.0.0.1:9093
      - --cluster.listen-address=
    volumes: ["./prometheus:/etc/alertmanager:ro", "alertmanager:/alertmanager"]

  grafana:
    <<: *service
    image: grafana/grafana:11.6.0
    environment:
      GF_SERVER_HTTP_ADDR: 127.0.0.1
      GF_AUTH_ANONYMOUS_ENABLED: "true"
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/grafana/gradwatch:ro

volumes:
  gradwatch:
  prometheus:
  alertmanager:

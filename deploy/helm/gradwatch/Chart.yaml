apiVersion: v2
name: gradwatch
description: Numerical telemetry for distributed training
version: 0.3.0
appVersion: 0.3.0
kubeVersion: ">=1.25.0-0"

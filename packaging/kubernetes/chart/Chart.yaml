apiVersion: v2
name: aicache
description: Mounts one training dataset on every node, cached in RAM and on local disk
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.24.0-0"

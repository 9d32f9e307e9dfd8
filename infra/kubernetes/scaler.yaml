apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {name: worker}
spec:
  scaleTargetRef: {name: worker}
  minReplicaCount: 2
  maxReplicaCount: 20  # Set this by the model server's capacity. More workers do not raise it.
  triggers:
    # The work queue only wakes workers, so its length says nothing about the backlog.
    - type: prometheus
      metadata:
        serverAddress: http://prometheus.monitoring:9090
        # Every replica reports the whole fleet's figure, or NaN if it cannot reach Redis.
        query: max(handrail_demand{namespace="handrail"} >= 0)
        threshold: "80"  # Tasks per worker, out of a --concurrency of 100.
        ignoreNullValues: "false"  # A missing metric must not scale the fleet down.

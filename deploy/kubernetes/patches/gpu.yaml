# kubectl patch deployment octavo-worker --patch-file deploy/kubernetes/patches/gpu.yaml
spec:
  template:
    spec:
      containers:
        - name: worker
          env:
            # With this, a GPU that torch cannot use is an error, and not a fall back to the CPU.
            - {name: OCTAVO_DEVICE, value: cuda}
          resources:
            limits: {cpu: "4", memory: 32Gi, nvidia.com/gpu: 1}

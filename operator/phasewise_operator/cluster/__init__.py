"""The operator's dealings with Kubernetes. Nothing outside this package imports kopf or kubernetes."""

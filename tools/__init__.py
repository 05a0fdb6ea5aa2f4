"""Set-up and the checks that need no GPU. Run each as `python -m tools.<name>`."""

"""What every flow needs: a Prefect server, credentials, progress and its page in the UI."""

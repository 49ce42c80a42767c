"""HTTP in front of the client. It keeps no state, so any number of gateways can run. See docs/http-api.md."""

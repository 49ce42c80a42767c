"""HTTP APIs as tools, from an OpenAPI document or an `ai-plugin.json` that points to one."""

"""The typed graph between the YAML and the kernels. docs/architecture.md has a glossary."""

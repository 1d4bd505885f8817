site_name: langgraph_nappai
theme:
  name: readthedocs
  highlightjs: false # it would be fetched from another site
hooks: [tools/site_files.py]
watch: [README.md, CHANGELOG.md]
markdown_extensions: [tables, pymdownx.superfences]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Overview: README.md
  - Tutorial: docs/tutorial.md
  - Topics:
      - docs/checkpointers.md
      - docs/threads.md
      - docs/chat-memory.md
      - docs/transcripts.md
      - docs/store.md
      - docs/named-states.md
      - docs/agents.md
  - Where it runs:
      - docs/web-service.md
      - docs/integrations.md
      - docs/sqlite.md
      - docs/connecting.md
  - Operating it:
      - docs/production.md
      - docs/safety.md
      - docs/moving.md
      - CHANGELOG.md
      - docs/cli.md
  - Reference:
      - docs/api.md
      - docs/benchmarks.md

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
      - docs/chat-window.md
      - docs/store.md
      - docs/named-states.md
      - docs/agents.md
  - Where it runs:
      - docs/web-service.md
      - docs/langgraph-dev.md
      - docs/langflow.md
      - docs/sqlite.md
      - docs/connecting.md
  - Operating it:
      - docs/production.md
      - docs/backup.md
      - docs/migrating.md
      - CHANGELOG.md
      - docs/cli.md
  - Reference:
      - docs/api.md
      - docs/benchmarks.md
      - docs/trials.md
  - For contributors:
      - docs/architecture.md
      - docs/stored-format.md

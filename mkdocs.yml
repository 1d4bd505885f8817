site_name: langgraph_nappai
theme:
  name: readthedocs
  highlightjs: false # it would be fetched from another site
hooks: [tools/site_files.py]
watch: [README.md, CHANGELOG.md]
markdown_extensions: [tables, pymdownx.superfences]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            force_inspection: true # a method and its async twin are made when the class is
            filters: ["!^_"]
            heading_level: 3
            merge_init_into_class: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            docstring_section_style: list
            docstring_options: {warn_missing_types: false}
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
      - docs/postgres.md
      - docs/connecting.md
  - Operating it:
      - docs/page.md
      - docs/on-call.md
      - docs/production.md
      - docs/safety.md
      - docs/moving.md
      - CHANGELOG.md
      - docs/cli.md
  - Reference:
      - docs/api.md
      - docs/benchmarks.md
      - CONTRIBUTING.md

site_name: grokstream
site_description: Run xAI's Grok Build CLI from async Python
theme:
  name: readthedocs
nav:
  - index.md
  - How-to guides:
      - chat.md
      - fixing.md
      - tools.md
      - self-hosted.md
      - testing.md
      - integrations.md
      - temporal.md
  - Reference:
      - settings.md
      - permissions.md
      - events.md
      - usage.md
      - errors.md
      - cancellation.md
      - sessions.md
      - command-line.md
      - speed.md
      - reference.md
  - contributing.md
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            inherited_members: true
            members_order: source
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            filters: ["!^_"]

site_name: omop-prognosis
site_description: From an OMOP database to a validated, shareable prognosis model
use_directory_urls: false # so that the site can be read from a folder, with no server

theme:
  name: material
  font: false # the default fonts come from the network
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections

nav:
  - Start:
      - Overview: index.md
      - Your first study: first-study.md
      - OHDSI's terms and ours: ohdsi-terms.md
  - How to:
      - Connect and check your data: data.md
      - Copy a CDM from a warehouse: extract.md
      - Define a study: studies.md
      - Define a cohort from events: events.md
      - Use OHDSI cohorts: ohdsi-cohorts.md
      - Choose a model: models.md
      - Regression and named predictors: regression.md
      - Read the results: evaluation.md
      - Add to a finished run: revising.md
      - Validate a model: validating.md
      - Pool several sites: pooling.md
      - Predict: predicting.md
      - Explain a prediction: explaining.md
      - Share a model: sharing.md
      - Use your own Trainer script: trainer.md
      - Export to MEDS: meds.md
      - Run on a server or a cluster: engines.md
      - Write a plugin: plugins.md
  - Reference:
      - Built-in studies: built-in-studies.md
      - Conventions of real databases: conventions.md
      - What may leave the hospital: privacy.md
      - Hooks: hooks.md
      - API: api.md
      - Figures: figures.md
  - Contributing: contributing.md

# Under --strict, these make a broken link or a page outside the navigation fail the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

hooks:
  - scripts/api_reference.py

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., plugins]
          options:
            docstring_style: google
            docstring_section_style: list
            docstring_options:
              warn_missing_types: false
            filters: ["!^_", "!^model_config$"]
            heading_level: 3
            members_order: source
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false

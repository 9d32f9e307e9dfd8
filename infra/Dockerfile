FROM python:3.13-slim AS build
WORKDIR /source
COPY . .
# Lists the dependencies in pyproject.toml, except those that it names under `not-in-image`.
RUN python -c "import re, tomllib; \
    config = tomllib.load(open('pyproject.toml', 'rb')); \
    declared = config['project']['dependencies']; \
    omitted = config['tool']['handrail']['not-in-image']; \
    print(*(d for d in declared if re.match(r'[\w.-]+', d)[0] not in omitted), sep='\n')" \
    > requirements.txt
RUN python -m venv /opt/handrail \
    && /opt/handrail/bin/pip install --no-cache-dir -c constraints.txt -r requirements.txt \
    && /opt/handrail/bin/pip install --no-cache-dir --no-deps .

FROM python:3.13-slim
# tini reaps the processes that tools leave behind. A new volume takes its owner from /archive.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --home-dir /tmp --no-create-home handrail \
    && install --directory --owner handrail --group handrail /archive
COPY --from=build /opt/handrail /opt/handrail
ENV PATH=/opt/handrail/bin:$PATH
USER 10001:10001
# Mount or copy handrail.yaml, and the modules that it imports, here.
WORKDIR /project
ENTRYPOINT ["tini", "--", "handrail"]

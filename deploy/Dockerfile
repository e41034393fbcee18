# The service, without Spark or DeepSpeed. docs/service.md says how to build and run it.
FROM python:3.11-slim

# LightGBM needs OpenMP's library.
RUN apt-get update && apt-get install --yes --no-install-recommends libgomp1 \
    && rm -rf /var/lib/apt/lists/*
WORKDIR /src
COPY constraints.txt deploy/requirements-serve.txt ./
# Add `transformers` for a backbone that runs on its modules.
ARG MORE_PACKAGES=""
RUN pip install --no-cache-dir --constraint constraints.txt --requirement requirements-serve.txt \
    $MORE_PACKAGES
COPY . .
RUN pip install --no-cache-dir --no-deps . \
    && useradd --create-home bigfair \
    && install --directory --owner bigfair /state

USER bigfair
WORKDIR /state
VOLUME /state
ENV BIGFAIR_STATE=/state/state.db
EXPOSE 8000
HEALTHCHECK --start-period=2m \
    CMD ["python", "-c", "import urllib.request as u; u.urlopen('http://127.0.0.1:8000/health')"]
# It refuses to start without BIGFAIR_TOKEN.
ENTRYPOINT ["bigfair", "serve", "--host", "0.0.0.0"]
CMD ["/store/production"]

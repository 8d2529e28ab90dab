# Two oracle servers and a coordinator, over TLS with a token. README.md sets the variables.
x-common: &common
  image: ${LPIGD_IMAGE:-lpigd-dist}
  # The owner of the mounted key and of the output folder.
  user: ${LPIGD_USER:?set it to your UID:GID}
  init: true
  read_only: true
  tmpfs: [/tmp:exec]
  cap_drop: [ALL]
  environment:
    HOME: /tmp
    LPIGD_TOKEN: ${LPIGD_TOKEN:?set it to a long random text}

x-oracle: &oracle
  <<: *common
  command: [serve, /job/job.toml, --listen, "0.0.0.0:50051", --health-listen, "127.0.0.1:50052",
            --tls-cert, /run/secrets/tls.crt, --tls-key, /run/secrets/tls.key]
  volumes:
    - ${LPIGD_JOB:?set it to the job's folder}:/job:ro
  secrets: [tls.crt, tls.key]
  cpus: 2
  mem_limit: 2g
  restart: on-failure
  stop_grace_period: 10m  # SIGTERM lets running calls finish
  healthcheck:
    test:
      - CMD
      - python
      - -c
      - |
        import grpc
        from grpc_health.v1 import health_pb2 as health, health_pb2_grpc as stubs
        channel = grpc.insecure_channel("127.0.0.1:50052", [("grpc.enable_http_proxy", 0)])
        reply = stubs.HealthStub(channel).Check(health.HealthCheckRequest(), timeout=3)
        raise SystemExit(reply.status != reply.SERVING)
    interval: 5s
    start_period: 5m

services:
  oracle-a: *oracle
  oracle-b: *oracle
  coordinator:
    <<: *common
    command: [fit, /job/job.toml, --out, /out, --ca, /run/secrets/tls.crt,
              --on, "grpcs://oracle-a:50051", --on, "grpcs://oracle-b:50051"]
    volumes:
      - ${LPIGD_JOB}:/job:ro
      - ${LPIGD_OUT:?set it to the output folder}:/out
    secrets: [tls.crt]
    depends_on:
      oracle-a: {condition: service_healthy}
      oracle-b: {condition: service_healthy}

networks:
  default:
    internal: true

secrets:
  tls.crt:
    file: ${LPIGD_TLS:?set it to the folder with tls.crt and tls.key}/tls.crt
  tls.key:
    file: ${LPIGD_TLS}/tls.key

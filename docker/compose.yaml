# From the top of the source tree:
#   docker compose -f docker/compose.yaml up --build
# A variable below that has no value is passed on from the shell, if it is set there.
name: gannet
services:
  gannet:
    image: gannet
    build:
      context: ..
      dockerfile: docker/Dockerfile
    environment:
      GANNET_DEVICE: cuda
      GANNET_MODEL:
      GANNET_API_KEY:
      HF_TOKEN:
    ports:
      # Set GANNET_API_KEY before opening this to other machines.
      - "127.0.0.1:8080:8080"
    volumes:
      - models:/data
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]
    restart: unless-stopped
    # More than --drain-delay-seconds and --drain-seconds together.
    stop_grace_period: 150s
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

volumes:
  models:

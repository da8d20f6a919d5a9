# Kafka, MySQL and Tallygate on one machine, for evaluation. See docs/guides/deploy.md.
name: tallygate

services:
  tallygate:
    build: {context: ../.., dockerfile: deploy/Dockerfile}
    command: [run, --data=/var/lib/tallygate]
    environment:
      SHOP_URL: mysql://tallygate:${MYSQL_PASSWORD:?put it in .env}@mysql:3306
      CONSOLE_PASSWORD: ${CONSOLE_PASSWORD:?put it in .env}
    ports:
      - 127.0.0.1:8080:8080
      - 127.0.0.1:9092-9093:9092-9093   # the gate's bootstrap port, and broker 1's
    volumes:
      - ./config:/etc/tallygate:ro      # a directory, because a file mount does not follow an atomic rename
      - state:/var/lib/tallygate
    depends_on: [kafka, mysql]          # Tallygate retries until they accept connections
    cap_drop: [ALL]
    restart: unless-stopped
    stop_grace_period: 30s

  kafka:
    image: apache/kafka:4.1.0
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: PLAINTEXT://:9092,CONTROLLER://localhost:9093
      KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://kafka:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
    volumes: ["kafka:/var/lib/kafka/data"]
    restart: unless-stopped

  mysql:
    image: mysql:8.4
    command: [--binlog-row-metadata=FULL, --gtid-mode=ON, --enforce-gtid-consistency=ON]
    environment:
      # root has no password, and can log in only from inside this container.
      MYSQL_ALLOW_EMPTY_PASSWORD: "yes"
      MYSQL_ROOT_HOST: localhost
      MYSQL_USER: tallygate
      MYSQL_PASSWORD: ${MYSQL_PASSWORD:?put it in .env}
    volumes:
      - ./shop.sql:/docker-entrypoint-initdb.d/shop.sql:ro
      - mysql:/var/lib/mysql
    restart: unless-stopped

volumes:
  state:
  kafka:
  mysql:
